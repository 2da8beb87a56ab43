"""`rdzv doctor`: what is wrong with this machine, the coordinator, or the links between the PCs."""
