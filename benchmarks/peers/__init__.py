"""What linattn is compared with. Each peer imports its library only when it is used."""
