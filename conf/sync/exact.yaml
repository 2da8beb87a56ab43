# Every gradient is summed in full at every step.
mode: exact
