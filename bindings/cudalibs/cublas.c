/* cuBLAS. */
#include "internal.h"

static const statuses own = {.invalid = 7, .unsupported = 15, .failed = 13};

#include "cublas.def"

/* The rest of what PyTorch and cuSOLVER bind: for real numbers, for complex ones, and for both. */
#define WHAT __func__
#define R(name) REFUSED(cublasS##name) REFUSED(cublasD##name)
#define C(name) REFUSED(cublasC##name) REFUSED(cublasZ##name)
#define B(name) R(name) C(name)
#define F(name) REFUSED(cublas##name)

R(asum_v2) R(ger_v2) R(nrm2_v2) R(rotm_v2) R(rotmg_v2)
C(gerc_v2) C(geru_v2) C(hemm_v2) C(hemv_v2) C(her2_v2) C(her2k_v2) C(her_v2) C(herk_v2)
B(axpy_v2) B(copy_v2) B(geam) B(gelsBatched) B(gemmBatched) B(geqrfBatched) B(getrfBatched) B(getrsBatched) B(rot_v2)
B(rotg_v2) B(scal_v2) B(swap_v2) B(symm_v2) B(symv_v2) B(syr2_v2) B(syr2k_v2) B(syr_v2) B(syrk_v2) B(trmm_v2) B(trmv_v2)
B(trsv_v2)
F(Csrot_v2) F(Csscal_v2) F(Dzasum_v2) F(Dznrm2_v2) F(Scasum_v2) F(Scnrm2_v2) F(Zdrot_v2) F(Zdscal_v2)
F(Icamax_v2) F(Icamin_v2) F(Idamax_v2) F(Idamin_v2) F(Isamax_v2) F(Isamin_v2) F(Izamax_v2) F(Izamin_v2)
F(GetMatrixAsync) F(GetVectorAsync) F(SetMatrixAsync) F(SetVectorAsync)

R(ger_v2_64) R(rot_v2_64) R(symm_v2_64) R(symv_v2_64) R(syr2k_v2_64)
C(gerc_v2_64) C(geru_v2_64) C(hemm_v2_64) C(hemv_v2_64) C(her2k_v2_64)
B(copy_v2_64) B(dgmm) B(geam_64) B(gemmStridedBatched_64) B(gemm_v2_64) B(gemvStridedBatched_64) B(gemv_v2_64) B(scal_v2_64)
B(swap_v2_64) B(syrkx) B(trmm_v2_64) B(trmv_v2_64) B(trsm_v2_64)
F(Csrot_v2_64) F(Csscal_v2_64) F(Zdrot_v2_64) F(Zdscal_v2_64) F(SetAtomicsMode) F(SetEmulationStrategy) F(SetEnvironmentMode)

#define SETTING(name) F(Get##name) F(Set##name)
SETTING(EmulationSpecialValuesSupport) SETTING(FixedPointEmulationMantissaBitOffset) SETTING(FixedPointEmulationMantissaControl)
SETTING(FixedPointEmulationMaxMantissaBitCount)
