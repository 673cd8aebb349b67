"""The commands of packages that import torch. Each checks its input before it imports one, so it refuses at once."""
