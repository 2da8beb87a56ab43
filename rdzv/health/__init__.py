"""Finding a dead, silent or hung worker. `verdict` decides, and the other modules gather the evidence."""
