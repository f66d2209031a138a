//go:build linux && !tutti_static

package driver

var cuLaunchKernelEx = declare("cuLaunchKernelEx")

const launchClusterDimension = 4 // a CUlaunchAttributeID

func (g *gpu) Enter(fn func()) error {
	f := newFrame(g.context)
	defer f.release()
	if f.unusable == nil {
		fn()
	}
	return f.unusable
}

func (g *gpu) LaunchClusters(s Stream, fn Function, grid Grid, cluster [3]int, params []byte) error {
	f := newFrame(g.context)
	defer f.release()
	const config, attribute = 6, 13 // the words at which a CUlaunchConfig and a CUlaunchAttribute start
	pair := func(low, high int) uint64 { return uint64(uint32(low)) | uint64(high)<<32 }
	b, t := grid.Blocks, grid.Threads
	*(*[22]uint64)(f.words[:]) = [22]uint64{
		launchBuffer, uint64(f.stage(params)), launchBufferSize, uint64(f.out(5)), 0, uint64(len(params)),
		config: pair(b[0], b[1]), pair(b[2], t[0]), pair(t[1], t[2]), uint64(grid.SharedBytes), uint64(s), uint64(f.out(attribute)), 1,
		attribute: launchClusterDimension, pair(cluster[0], cluster[1]), uint64(cluster[2]),
	}
	var extra uintptr
	if len(params) > 0 {
		extra = f.out(0)
	}
	return f.call(cuLaunchKernelEx, f.out(config), uintptr(fn), 0, extra)
}
