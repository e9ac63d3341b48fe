"""An example gpuprobe plugin, which times the steps of a job."""
