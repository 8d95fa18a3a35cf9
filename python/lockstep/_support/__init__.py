"""What the other parts of the package ask of the interpreter and the machine."""
