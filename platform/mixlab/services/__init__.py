"""Start the services that studies use: Prefect, MLflow and Ray."""
