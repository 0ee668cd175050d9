"""Decides how a traced step runs on a GPU. Generates no code and does not access a device.

tuning     thresholds and cost-model constants of the whole backend
passes     graph rewrites: assigns matmuls to cuBLAS and splits long reductions
tasks      the tasks of a step, and their buffers
plan       the base of the two plans: groups tasks into phases, and lays out the workspace
phased     the plan with one launch per phase
resident   the plan that runs a whole call in one block
tiling     maps the loops of a fused kernel onto the threads of a block
"""
