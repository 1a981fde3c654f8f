"""The measurements of speed, start-up and memory."""
