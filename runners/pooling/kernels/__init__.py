"""The layers of BERT and its kin, in kernels that are built like those of the CPU back end."""
