from cktune import Algorithm, KernelSet, Signature

mine = KernelSet("mine").add(
    Signature().dtype("fp16").layout("rcr"),
    Algorithm().tile(128, 128, 64).wave(2, 2, 1).warp(32, 32, 16).pipeline("compv3").scheduler("*"),
    arch="gfx942",
)
