"""Plans: a graph captured once into a program that runs at every step."""
