"""What version 0.1.0 did, recorded with its own code, for comparison with the present code. See record.py."""
