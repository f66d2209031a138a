/* The attributes of a launch, which CUDA's runtime and its driver lay out alike. This is no part of libtutti's interface. */
#ifndef TUTTI_LAUNCH_H
#define TUTTI_LAUNCH_H

typedef struct { int id; _Alignas(8) unsigned values[16]; } launch_attribute;

enum { LAUNCH_IGNORE = 0, LAUNCH_COOPERATIVE = 2, LAUNCH_CLUSTER = 4, LAUNCH_CLUSTER_POLICY = 5, LAUNCH_MAY_OVERLAP = 6, LAUNCH_PRIORITY = 8 };

typedef struct {
	int refused; /* an attribute that a remote GPU does not support, or 0 */
	unsigned cooperative, cluster[3];
} launch_options;

/* Three attributes only say when and where blocks had best start, and it is right to leave them unused. */
static inline launch_options read_launch_attributes(const launch_attribute *attributes, unsigned count) {
	launch_options o = {0};
	for (unsigned i = 0; i < count; i++) {
		const launch_attribute *a = &attributes[i];
		if (a->id == LAUNCH_COOPERATIVE) o.cooperative = a->values[0] != 0;
		else if (a->id == LAUNCH_CLUSTER) o.cluster[0] = a->values[0], o.cluster[1] = a->values[1], o.cluster[2] = a->values[2];
		else if (a->id != LAUNCH_IGNORE && a->id != LAUNCH_CLUSTER_POLICY && a->id != LAUNCH_MAY_OVERLAP && a->id != LAUNCH_PRIORITY) o.refused = a->id;
	}
	return o;
}

#endif
