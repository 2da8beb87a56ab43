# Every worker holds the whole model, and takes a share of each batch.
mode: data
