package explain

import (
	"fmt"
	"io"
	"strings"

	"github.com/tutti/tutti/internal/plan"
)

// Steps writes a rank's plan, a step to a line. Src and dst are indexed by elements, and scratch
// memory by bytes. "After 3" waits for steps 0 to 3.
func (c *Call) Steps(w io.Writer, rank int) error {
	if n := c.job.Layout.Ranks(); rank < 0 || rank >= n {
		return fmt.Errorf("--rank is %d, but must be from 0 to %d", rank, n-1)
	}
	p := c.build(rank)
	fmt.Fprintf(w, "rank %d, on host %d, with %s of scratch memory:\n", rank, c.job.Layout.Host(rank), size(p.Scratch))
	waited := 0
	for i, step := range p.Steps {
		wait := ""
		if step.After > waited {
			wait, waited = fmt.Sprint("after ", step.After-1), step.After
		}
		fmt.Fprintf(w, "%5d  %-11s %s\n", i, wait, c.describe(step))
	}
	return nil
}

func (c *Call) describe(step plan.Step) string {
	src, dst := c.place(step.Src, step.Count), c.place(step.Dst, step.Count)
	switch step.Kind {
	case plan.Send:
		return fmt.Sprintf("send  %s to %d", src, step.Peer)
	case plan.Recv:
		return fmt.Sprintf("recv  %s from %d", dst, step.Peer)
	case plan.Copy:
		return fmt.Sprintf("copy  %s = %s", dst, src)
	}
	var operands []string
	for _, operand := range step.Operands {
		if operand.Peer == plan.Local {
			operands = append(operands, c.place(operand.Place, step.Count))
		} else {
			operands = append(operands, fmt.Sprintf("%sfrom %d", wide(operand.Place), operand.Peer))
		}
	}
	text := fmt.Sprintf("fold  %s = %s", dst, strings.Join(operands, " + "))
	if step.Final {
		text += ", final"
	}
	return text
}

func (c *Call) place(p plan.Place, count int) string {
	t := c.job.Request.Type
	switch {
	case count == 0:
		return "nothing"
	case p.Space == plan.Scratch:
		if p.Wide {
			t = t.Partial(c.job.Request.Op)
		}
		return fmt.Sprintf("%sscratch[%d:%d]", wide(p), p.Offset, p.Offset+count*t.Size())
	}
	name := [...]string{plan.Src: "src", plan.Dst: "dst"}[p.Space]
	return fmt.Sprintf("%s[%d:%d]", name, p.Offset/t.Size(), p.Offset/t.Size()+count)
}

func wide(p plan.Place) string {
	if p.Wide {
		return "wide "
	}
	return ""
}
