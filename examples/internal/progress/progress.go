// Package progress shows how far training has come.
package progress

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/term"
)

// A Display redraws one line on a terminal. Anywhere else, as under a launcher or in a log, it
// writes a line for each twentieth of the steps.
type Display struct {
	out          io.Writer
	terminal     bool
	steps, batch int

	// Since the last line:
	began time.Time
	count int
	loss  float64
}

// New returns a display for a number of steps, each of which trains on batch images.
func New(out io.Writer, steps, batch int) *Display {
	file, ok := out.(*os.File)
	return &Display{out: out, terminal: ok && term.IsTerminal(int(file.Fd())), steps: steps, batch: batch, began: time.Now()}
}

// Step notes that done steps are done, and the mean loss of the last one.
func (d *Display) Step(done int, loss float32) {
	const width = 20
	d.count++
	d.loss += float64(loss)
	filled, elapsed := done*width/d.steps, time.Since(d.began)
	if filled == (done-1)*width/d.steps && (!d.terminal || elapsed < 100*time.Millisecond) {
		return
	}
	line := fmt.Sprintf("[%-*s] step %*d/%d  loss %.3f  %6.0f images/s", width, strings.Repeat("=", filled),
		len(fmt.Sprint(d.steps)), done, d.steps, d.loss/float64(d.count), float64(d.count*d.batch)/elapsed.Seconds())
	switch {
	case !d.terminal:
		fmt.Fprintln(d.out, line)
	case done < d.steps:
		fmt.Fprint(d.out, "\r\x1b[K", line)
	default:
		fmt.Fprint(d.out, "\r\x1b[K", line, "\n")
	}
	d.began, d.count, d.loss = time.Now(), 0, 0
}
