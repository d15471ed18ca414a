"""What depends on the hardware: attention, graphs, memory, transfers and ranks."""
