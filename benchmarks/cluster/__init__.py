"""Measurements on several hosts. They need Linux, and most need root to make the hosts."""
