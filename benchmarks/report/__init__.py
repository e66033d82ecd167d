"""The tables in docs/ that are made from the recorded results. A module holds those of one benchmark."""
