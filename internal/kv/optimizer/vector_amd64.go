package optimizer

import "golang.org/x/sys/cpu"

//go:generate go run -C ../../reduce/gen ./optimizers

var kernels = func() (all [loops]kernel) {
	if cpu.X86.HasAVX2 {
		all = [loops]kernel{
			decay: decayAVX2, descend: descendAVX2, momentum: momentumAVX2, lateMomentum: lateMomentumAVX2, adagrad: adagradAVX2,
			adaDelta: adaDeltaAVX2, normalize: normalizeAVX2, adam: adamAVX2, adamax: adamaxAVX2,
		}
	}
	return all
}()
