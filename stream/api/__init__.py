"""The Python API, which `import ripplewalk` exports."""
