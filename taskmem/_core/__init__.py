"""The records, and the stages that store and recall them. Stores and models are known only as protocols."""
