"""Where a worker's groups come from: one process, a fixed launcher, or our torchrun handler."""
