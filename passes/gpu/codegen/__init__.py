"""What `distribute` emits with: a thread's fragments, memory and instructions."""
