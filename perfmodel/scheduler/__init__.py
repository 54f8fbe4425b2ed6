"""Each server's rules for what runs next."""

from perfmodel.scheduler.base import Scheduler
from perfmodel.scheduler.fpga import FpgaScheduler
from perfmodel.scheduler.llama_cpp import LlamaCppScheduler
from perfmodel.scheduler.vllm import VllmScheduler
from perfmodel.settings import Server

SCHEDULERS: dict[Server, type[Scheduler]] = {
    Server.VLLM: VllmScheduler,
    Server.LLAMA_CPP: LlamaCppScheduler,
    Server.FPGA: FpgaScheduler,
}
