"""The schemas of the OpenAPI document that no model elsewhere in mixlab gives."""
