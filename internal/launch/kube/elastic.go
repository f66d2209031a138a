package kube

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
)

// maxFailures is how often an index of an elastic job may fail. Kubernetes never forgets a failure, so this is more than
// tutti run allows in a row.
const maxFailures = 20

// members returns where a pod looks for the job: at the first pod, and at the Service's name, which stands for all.
func (j Job) members() string {
	return fmt.Sprintf("%[1]s-0.%[1]s:%[2]s,%[1]s:%[2]s", j.Name, rendezvousPort)
}

func (j Job) checkElastic() error {
	switch {
	case j.Elastic == nil:
	case *j.Elastic < 1 || *j.Elastic > j.Ranks:
		return fmt.Errorf("--elastic is %d, and must be the fewest ranks with which the job may go on: 1 to %d", *j.Elastic, j.Ranks)
	case j.Servers > 0:
		return errors.New("--elastic cannot be used with --servers, whose workers are fixed")
	}
	return nil
}

// replaceSinglePods changes a Job's spec so that each index has its own retries. A pod that is evicted or preempted,
// or that leaves at SIGTERM, uses up none. The Job fails as a whole once too few indexes are left. It is complete once a
// pod has succeeded, since the members finish together, and a replacement may still be waiting for a node.
func (j Job) replaceSinglePods(spec object) {
	delete(spec, "backoffLimit")
	spec["backoffLimitPerIndex"] = maxFailures
	spec["maxFailedIndexes"] = j.pods() - (*j.Elastic+j.PerPod-1)/j.PerPod
	spec["successPolicy"] = object{"rules": []object{{"succeededCount": 1}}}
	if own := j.Template.successPolicy; own != nil {
		spec["successPolicy"] = own
		j.Template.LeftOut = slices.DeleteFunc(j.Template.LeftOut, func(path string) bool { return strings.HasSuffix(path, ".successPolicy") })
	}
	policy, _ := spec["podFailurePolicy"].(object)
	own, _ := policy["rules"].([]any) // the first rule that matches counts
	spec["podFailurePolicy"] = object{"rules": append(slices.Clone(own),
		object{"action": "Ignore", "onPodConditions": []object{{"type": "DisruptionTarget", "status": "True"}}},
		object{"action": "Ignore", "onExitCodes": object{"operator": "In", "values": []int{128 + int(syscall.SIGTERM)}}},
	)}
}
