from gpuprobe_trace_prep.kernels.reference import index_branches as index_branches
from gpuprobe_trace_prep.kernels.reference import insert as insert
from gpuprobe_trace_prep.kernels.reference import parse_ids as parse_ids
from gpuprobe_trace_prep.kernels.reference import paths as paths
from gpuprobe_trace_prep.kernels.reference import stack_runs as stack_runs
