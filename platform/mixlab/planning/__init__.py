"""Turn a study's arms into the graph of steps that trains and scores them."""
