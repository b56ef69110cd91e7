"""One file per kind of step: settings and inputs in, an artifact out."""
