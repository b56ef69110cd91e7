"""What is kept: artifacts, their lineage, and MLflow's view of them."""
