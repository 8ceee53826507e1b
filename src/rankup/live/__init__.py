"""What `rankup run` tells the world about a job. All of it is read from the one `JobState` and its entries.

history  past runs, from their run directories
"""
