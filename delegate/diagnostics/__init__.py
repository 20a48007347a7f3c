"""What the diagnostic options write, in Arm NN's formats. It is imported only when one of them is set."""
