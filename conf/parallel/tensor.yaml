# The workers share each matrix product. It is for the GPUs of one machine.
mode: tensor
memory_gb: null  # what this worker may use of its device; null: what is free at the start
