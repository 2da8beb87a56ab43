"""How the replicas combine what each has computed in a step."""
