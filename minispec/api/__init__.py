"""What crosses the public interface: parameters, outputs, errors, drafts and chat messages."""
