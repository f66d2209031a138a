package nccl

import (
	"cmp"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/job/uniqueid"
)

// NewID returns an id as ncclGetUniqueId does.
func NewID() (uniqueid.ID, error) {
	addr := strings.TrimSpace(os.Getenv("NCCL_COMM_ID"))
	if addr == "" {
		return uniqueid.New()
	}
	id, err := uniqueid.At(addr)
	if err != nil {
		return id, misuse("NCCL_COMM_ID=%.80q: %v", addr, err)
	}
	return id, nil
}

// maxCTAs is the bound that NCCL puts on a larger one.
const maxCTAs = 64

// LimitBlocks applies the maxCTAs of a new communicator's configuration.
func LimitBlocks(c *comm.Comm, most int32) {
	c.LimitGPUBlocks(min(most, maxCTAs))
	config := c.Config()
	config.Log.Info("tutti: the communicator's kernels are bounded", "rank", c.Rank(), "size", c.Size(), "blocks", config.GPUBlocks)
}

var adoption struct {
	sync.Mutex
	done bool
}

// AdoptSettings sets tutti's variables from NCCL's, the first time that it succeeds. Those that are set already win.
func AdoptSettings() error {
	adoption.Lock()
	defer adoption.Unlock()
	if adoption.done {
		return nil
	}
	h := host{getenv: os.Getenv, cards: os.DirFS("/sys/class/infiniband")}
	interfaces, _ := net.Interfaces() // with none, joining says what is wrong
	for _, i := range interfaces {
		h.interfaces = append(h.interfaces, i.Name)
	}
	settings, err := h.translate()
	for name, value := range settings {
		err = cmp.Or(err, os.Setenv(name, value))
	}
	adoption.done = err == nil
	return err
}

// A host is what the meaning of NCCL's variables depends on.
type host struct {
	getenv     func(string) string
	interfaces []string
	cards      fs.FS // a folder for each RDMA device, as in sysfs
}

func (h host) get(name string) string { return strings.TrimSpace(h.getenv(name)) }

// translate returns the values for those of tutti's variables that are not set.
func (h host) translate() (map[string]string, error) {
	settings := map[string]string{}
	for name, value := range map[string]func() (string, error){
		"TUTTI_IFACE":       h.chooseInterfaces,
		"TUTTI_LOG":         h.logLevel,
		"TUTTI_TRANSPORT":   h.ifOn("NCCL_IB_DISABLE", "shm,tcp"),
		"TUTTI_GPU_P2P":     h.ifOn("NCCL_P2P_DISABLE", "0"),
		"TUTTI_GPU_BLOCKS":  h.maxBlocks,
		"TUTTI_RDMA_DEVICE": h.chooseCards,
		"TUTTI_RDMA_CLASS":  func() (string, error) { return h.number("NCCL_IB_TC", 255) },
		"TUTTI_RDMA_SL":     func() (string, error) { return h.number("NCCL_IB_SL", 15) },
	} {
		if h.get(name) != "" {
			continue
		}
		if v, err := value(); err != nil {
			return nil, err
		} else if v != "" {
			settings[name] = v
		}
	}
	return settings, nil
}

// number returns a variable in decimal, or "" if it is not set, or has NCCL's -1 for the default.
func (h host) number(name string, most int64) (string, error) {
	text := cmp.Or(h.get(name), "-1")
	switch n, err := strconv.ParseInt(text, 0, 64); {
	case err != nil || n < -1 || n > most:
		return "", misuse("%s=%.80q: write a number from 0 to %d", name, text, most)
	case n == -1:
		return "", nil
	default:
		return fmt.Sprint(n), nil
	}
}

// ifOn takes a switch that is no number to be off, as NCCL does, so that a job which ran there still starts.
func (h host) ifOn(name, value string) func() (string, error) {
	return func() (string, error) {
		if n, _ := strconv.ParseInt(h.get(name), 0, 64); n > 0 {
			return value, nil
		}
		return "", nil
	}
}

// maxBlocks ignores what is no positive number, as NCCL does.
func (h host) maxBlocks() (string, error) {
	if n, err := strconv.ParseInt(h.get("NCCL_MAX_CTAS"), 0, 32); err == nil && n > 0 {
		return fmt.Sprint(min(n, maxCTAs)), nil
	}
	return "", nil
}

func (h host) logLevel() (string, error) {
	return map[string]string{"INFO": "info", "TRACE": "debug"}[strings.ToUpper(h.get("NCCL_DEBUG"))], nil
}

// A filter is a list of prefixes: after ^ of what to leave out, and after = of whole names. An empty one allows all.
type filter struct {
	exclude, exact bool
	entries        []entry
}

type entry struct {
	name string
	port int // 0 is any
}

func parseFilter(text string) (f filter) {
	text, f.exclude = strings.CutPrefix(text, "^")
	text, f.exact = strings.CutPrefix(text, "=")
	for name := range strings.SplitSeq(text, ",") {
		if name = strings.TrimSpace(name); name != "" {
			f.entries = append(f.entries, entry{name: name})
		}
	}
	return f
}

func (f filter) allows(name string, port int) bool {
	return f.entries == nil || f.exclude != slices.ContainsFunc(f.entries, func(e entry) bool {
		return (e.name == name || !f.exact && strings.HasPrefix(name, e.name)) && (e.port == 0 || e.port == port)
	})
}

func (h host) chooseInterfaces() (string, error) {
	pattern := h.get("NCCL_SOCKET_IFNAME")
	if pattern == "" {
		return "", nil
	}
	f := parseFilter(pattern)
	chosen := slices.DeleteFunc(slices.Clone(h.interfaces), func(name string) bool { return !f.allows(name, 0) })
	return cmp.Or(strings.Join(chosen, ","), pattern), nil // with no match, joining says what there is
}

// noCard stands for a device if none is allowed. The ranks then use TCP, and their warning quotes it.
const noCard = "none that NCCL_IB_HCA allows"

// chooseCards lists the ports that NCCL_IB_HCA allows, and for those of RoCE the GID of NCCL_IB_GID_INDEX.
func (h host) chooseCards() (string, error) {
	f := parseFilter(h.get("NCCL_IB_HCA"))
	for i, e := range f.entries {
		fields := strings.Split(e.name+":", ":") // a rail and a plane may follow the port
		port, err := strconv.ParseUint(cmp.Or(fields[1], "0"), 10, 8)
		if err != nil || fields[0] == "" {
			return "", misuse("NCCL_IB_HCA: %.40q is not DEVICE or DEVICE:PORT, such as mlx5_0:1", e.name)
		}
		f.entries[i] = entry{fields[0], int(port)}
	}
	gid, err := h.number("NCCL_IB_GID_INDEX", 255)
	folders, _ := fs.Glob(h.cards, "*/ports/*")
	if err != nil || f.entries == nil && gid == "" || folders == nil {
		return "", err
	}
	var chosen []string
	for _, folder := range folders {
		device, number, _ := strings.Cut(folder, "/ports/")
		if port, _ := strconv.Atoi(number); port == 0 || !f.allows(device, port) {
			continue
		}
		choice := device + ":" + number
		if layer, _ := fs.ReadFile(h.cards, folder+"/link_layer"); gid != "" && strings.TrimSpace(string(layer)) == "Ethernet" {
			choice += ":" + gid
		}
		chosen = append(chosen, choice)
	}
	return cmp.Or(strings.Join(chosen, ","), noCard), nil
}
