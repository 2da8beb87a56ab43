# As exact, but the gradients travel as bfloat16: half the bytes.
mode: half
bucket_mb: 4
