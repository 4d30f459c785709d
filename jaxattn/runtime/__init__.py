"""What any job needs of the machine: files, compiling, devices, threads, memory and Slurm."""
