"""What the commands for `.nic` files do."""
