"""`deploy`: from models and images to the one ONNX file that is served."""
