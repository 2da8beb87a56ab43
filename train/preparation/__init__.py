"""What happens before the first step: the task, its data, the first weights and a warm-up."""
