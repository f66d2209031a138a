package rdma

import (
	"math/big"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/machine"
)

// A location is where in its host a card, a GPU or a rank is.
type location struct {
	cpus    *big.Int // a bit for each near processor; nil if that is not known
	bridges []string // the way to a PCI device, from its root complex
}

// locateDevice reads a device's folder in sysfs.
func locateDevice(folder string) (l location) {
	mask, _ := os.ReadFile(filepath.Join(folder, "local_cpus"))
	l.cpus, _ = new(big.Int).SetString(strings.ReplaceAll(strings.TrimSpace(string(mask)), ",", ""), 16)
	path, _ := filepath.EvalSymlinks(folder)
	if _, way, found := strings.Cut(path, "/devices/pci"); found {
		l.bridges = strings.Split(way, "/")
	}
	return l
}

func locateCPUs(cpus []int) location {
	l := location{cpus: new(big.Int)}
	for _, cpu := range cpus {
		l.cpus.SetBit(l.cpus, cpu, 1)
	}
	return l
}

// nearness counts what two locations share: processors, and then each bridge.
func (l location) nearness(other location) (n int) {
	if l.cpus != nil && other.cpus != nil && new(big.Int).And(l.cpus, other.cpus).Sign() == 0 {
		return -1
	}
	for n < min(len(l.bridges), len(other.bridges)) && l.bridges[n] == other.bridges[n] {
		n++
	}
	return n
}

// locate returns the location of the rank, and of those who choose a card before it. A rank with a GPU is where that is,
// and comes after the host's earlier GPUs.
func (r Rank) locate(root string) (own location, rivals []location) {
	gpus := listGPUs(root)
	if index := ownGPU(gpus, len(r.Before)); index >= 0 {
		for _, g := range gpus[:index] {
			rivals = append(rivals, g.location)
		}
		return gpus[index].location, rivals
	}
	for _, cpus := range r.Before {
		rivals = append(rivals, locateCPUs(cpus))
	}
	return locateCPUs(machine.Describe().CPUs), rivals
}

type gpu struct {
	location
	uuid   string
	usable bool // no container or cgroup hides it
}

// listGPUs returns the host's NVIDIA GPUs in the order of the bus. It does not load CUDA, which takes seconds and
// does not survive a fork.
func listGPUs(root string) (gpus []gpu) {
	files, _ := filepath.Glob(filepath.Join(root, "proc/driver/nvidia/gpus/*/information"))
	for _, file := range files {
		text, _ := os.ReadFile(file)
		field := func(name string) string {
			_, rest, _ := strings.Cut(string(text), name+":")
			value, _, _ := strings.Cut(rest, "\n")
			return strings.TrimSpace(value)
		}
		gpus = append(gpus, gpu{
			location: locateDevice(filepath.Join(root, "sys/bus/pci/devices", filepath.Base(filepath.Dir(file)))),
			uuid:     field("GPU UUID"),
			usable:   unix.Access(filepath.Join(root, "dev/nvidia"+field("Device Minor")), unix.R_OK) == nil,
		})
	}
	return gpus
}

// ownGPU returns the GPU that a local rank takes by custom, among those that CUDA would show it, or -1.
func ownGPU(gpus []gpu, localRank int) int {
	var usable, visible []int
	for i, g := range gpus {
		if g.usable {
			usable = append(usable, i)
		}
	}
	list, chosen := os.LookupEnv("CUDA_VISIBLE_DEVICES")
	if !chosen {
		visible = usable
	}
	for name := range strings.SplitSeq(list, ",") {
		name = strings.TrimSpace(name)
		i, err := strconv.Atoi(name)
		if err != nil {
			i = slices.IndexFunc(usable, func(i int) bool { return name != "" && strings.HasPrefix(gpus[i].uuid, name) })
		}
		if i < 0 || i >= len(usable) { // which ends the list
			break
		}
		visible = append(visible, usable[i])
	}
	if len(visible) == 0 {
		return -1
	}
	return visible[localRank%len(visible)]
}
