"""Every export that has a stock twin, through each interface, at three sizes."""
