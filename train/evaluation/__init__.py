"""What an evaluation computes besides means."""
