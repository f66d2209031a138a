package machine

import (
	"bufio"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"
)

// HighStealTime reports whether this is a virtual machine whose host has lately kept its processors waiting. One that
// goes idle there may then take milliseconds to come back. It is cheap enough to be asked several times a second.
func HighStealTime() bool { return stealTime.recent(os.DirFS("/"), time.Now()) }

var stealTime stealMeter

// A stealMeter follows the kernel's count of the time that a hypervisor has stolen.
type stealMeter struct {
	mu           sync.Mutex
	used, stolen uint64 // clock ticks, at the last reading
	due, until   time.Time
}

const (
	stealShare  = 50 // more than one part in so many counts
	stealMemory = 30 * time.Second
)

func (m *stealMeter) recent(root fs.FS, now time.Time) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !now.Before(m.due) {
		used, stolen := processorTimes(root)
		if used < m.used || stolen < m.stolen { // it could not be read
			used, stolen = m.used, m.stolen
		}
		if more := stolen - m.stolen; more > 1 && more*stealShare > used-m.used { // a single tick may be rounding
			m.until = now.Add(stealMemory)
		}
		m.used, m.stolen, m.due = used, stolen, now.Add(time.Second)
		if stolen == 0 {
			m.due = now.Add(stealMemory) // real machines have many processors, which makes the file slow to read
		}
	}
	return now.Before(m.until)
}

// processorTimes returns the ticks of all processors since boot, or zeros if the system does not tell.
func processorTimes(root fs.FS) (used, stolen uint64) {
	file, err := root.Open("proc/stat")
	if err != nil {
		return 0, 0
	}
	defer file.Close()
	line, _ := bufio.NewReader(file).ReadString('\n')
	const user, nice, system, steal = 1, 2, 3, 8
	var ticks [steal + 1]uint64
	for i, field := range strings.Fields(line) {
		if i < len(ticks) {
			ticks[i], _ = strconv.ParseUint(field, 10, 64)
		}
	}
	return ticks[user] + ticks[nice] + ticks[system], ticks[steal]
}
