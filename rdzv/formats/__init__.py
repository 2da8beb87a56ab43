"""What is stored or sent: checkpoints, TensorBoard's event files, and the hub's messages."""
