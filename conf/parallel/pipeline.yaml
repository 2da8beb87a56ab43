# Each worker has some of the layers, by its memory and speed. It suits a home link.
mode: pipeline
memory_gb: null  # what this worker may use of its device; null: what is free at the start
