import torch

torch.set_num_threads(1)  # Tests run side by side, and threads that wait for each other's cores are very slow.
