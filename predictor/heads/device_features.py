"""What the device encoder reads of a device, for schedules and for ONNX Runtime's kernels on a CPU."""

from math import log

from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.cpus import lanes_of

# For each SM and GHz: the power of a V100, which holds its boost clock, and the most that vector units reach in fp16.
_AMPLE_WATTS = 2.5
_VECTOR_TFLOPS = 0.6
_AMPLE_BASE_CLOCK = 0.85  # of the boost clock


def device_features(device: Device) -> dict[str, float]:
    """What the roofline does not say: whose libraries run, whether power limits the clock, and the matrix units' age.

    Each figure stops where it stops meaning that. Beyond, it would only fingerprint a training device, and a Jetson
    would inherit the slow libraries of a Kepler card. Further figures did not help on chips left out of training.
    """
    if device.is_cpu:  # Stored predictors read the two zeros.
        return {"log_cores": log(device.sm_count), "log_lanes": log(lanes_of(device)), "zero1": 0.0, "zero2": 0.0}
    sm_ghz = device.sm_count * device.boost_mhz / 1e3
    half_tflops = device.peak_tflops.get("fp16", device.peak_tflops["fp32"])
    return {
        "amd": float(device.vendor == "amd"),
        "log_watts": log(min(device.tdp_w / sm_ghz, _AMPLE_WATTS)),
        "log_base_clock": log(min(device.base_mhz / device.boost_mhz, _AMPLE_BASE_CLOCK)),
        "log_half_tflops": log(max(half_tflops / sm_ghz, _VECTOR_TFLOPS)),
    }
