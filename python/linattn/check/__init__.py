"""``python -m linattn.check`` compares every operator on this machine with its plain reference."""
