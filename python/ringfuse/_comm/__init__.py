"""The communicator, the collectives, and the arrays that they take."""
